from mprewrite.cli.main import run

run()
