"""Downloads the programs and builds the images that the cluster needs."""
