from rltask.cli import run

run()
