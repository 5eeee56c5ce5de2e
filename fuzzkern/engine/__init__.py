"""The supervisor. It imports neither torch nor atheris, and owns deadlines and restarts."""
