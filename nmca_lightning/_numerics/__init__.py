"""Linear algebra, moments and splines. Nothing here knows of files, plots or Lightning."""
