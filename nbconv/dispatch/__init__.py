"""From a caller's arrays and options to a cached plan on the right back end."""
