"""One absl program per verb: flags in, one library call, a message and an exit code out."""
