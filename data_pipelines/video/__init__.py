"""Decodes video files in worker processes, with the timestamps, orientation and colors that a player displays."""
