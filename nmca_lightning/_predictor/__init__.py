"""The plain torch modules that predict. Nothing here knows of Lightning."""
