"""The way from rows to a tested model, in ``fit``. Nothing here knows of Lightning."""
