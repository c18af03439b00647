from kilnrt.cli import main

main()
