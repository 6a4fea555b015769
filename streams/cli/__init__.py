"""The goalstream command, one file a subcommand."""
