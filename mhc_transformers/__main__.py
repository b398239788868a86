from mhc_cli import main

main()
