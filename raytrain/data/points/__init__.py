"""Files of points. Nothing here needs torch."""
