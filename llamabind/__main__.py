from llamabind.cli import main

main(prog_name="llamabind")
