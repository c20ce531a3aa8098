from benchmarks.environments import main

main()
