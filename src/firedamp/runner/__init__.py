"""What every command needs: set-up, consent, calibration, workers and a heartbeat."""
