"""What each command does, as a function that returns a result. The command line and `clickmill.Project` call these."""
