"""Principal component analysis, streaming moments and whitening."""
