"""What the loop in `fuzzer/` needs of a worker: atheris, an executor and a reporter."""
