import pytest

from gpuenv.builder.runner import first_error, likely_cause, progress_of

ECHO = [
    "ninja: build stopped: subcommand failed.",
    "subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1.",
    "RuntimeError: Error compiling objects for extension",
]
NOISE = [
    "[1/2] /cuda/bin/nvcc -Werror=format-security -c error.cu -o error.o",
    "FAILED: error.o",
    'a.h(12): warning #177-D: variable "error" was declared but never referenced',
]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            'k.cu(41): error: no suitable conversion from "const at::DeprecatedTypeProperties"',
            "scalar_type()",
        ),
        ("src/a.cpp:3:10: fatal error: Eigen/Dense: No such file or directory", "`Eigen/Dense` is missing"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_60'", "does not know"),
        ("g++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1"),
        ("nvcc error   : 'cicc' died due to signal 9 (Kill signal)", "MAX_JOBS=1"),
        ("/usr/bin/ld: cannot find -lopenblas: No such file or directory", "`openblas` is missing"),
        ("a.cpp:9:1: fatal error: error writing to /tmp/c.s: No space left on device", "TMPDIR"),
        ("ninja: error: 'fmt/os.cc', needed by 'os.o', missing and no known rule to make it", "submodules"),
        ("ModuleNotFoundError: No module named 'pccm'", "imports `pccm`"),
    ],
)
def test_the_first_real_error_and_its_cause(line, cause):
    error = first_error([*NOISE, line, *ECHO])
    assert error == [line]
    assert cause in likely_cause(error)


def test_a_later_error_does_not_hide_the_first():
    lines = ["a.cu(1): error: first", "  int x = y;", "", "a.cu(2): error: second"]
    assert first_error(lines) == lines[:2]
    assert likely_cause(lines) is None


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("[3/21] /cuda/bin/nvcc -I/x -c -c /src/knn.cu -o knn.o", "[3/21] knn.cu"),
        ("[1/2] c++ -MMD -c '/my src/a b.cpp' -o a.o", "[1/2] a b.cpp"),
        ("/cuda/bin/gcc -fPIC -c src/a.c -o a.o", "a.c"),
        ("[ 40%] Building CUDA object CMakeFiles/x.dir/k.cu.o", "[40%] k.cu"),
        ("copying a.cu -> build", None),
    ],
)
def test_progress_names_the_file(line, expected):
    assert progress_of(line) == expected
