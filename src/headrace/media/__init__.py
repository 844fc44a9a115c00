"""Fetching and decoding the images and videos that requests refer to."""
