from fuzzkern.cli.main import main

main(prog_name="fuzzkern")
