"""The subcommands of `syncguard`. Each has `add_arguments(parser)` and `run(args)`."""
