"""A spatial autoencoder that learns keypoints from video without labels."""
