"""Chooses a stack: a request and a target in, a plan or the reasons for none out."""
