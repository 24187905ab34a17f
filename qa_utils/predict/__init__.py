"""From windows to answers: loading, routing, decoding and calibration."""
