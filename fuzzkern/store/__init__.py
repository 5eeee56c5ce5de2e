"""The workdir: its database, corpus and logs."""
