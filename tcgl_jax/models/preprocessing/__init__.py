"""Preprocessing that runs on the device: cropping, augmentation, optical flow and resampling."""
