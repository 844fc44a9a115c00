"""One module or folder for each model family."""
