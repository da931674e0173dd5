"""Start-up checks. Each runs a kernel on the device, forward and backward, in the form that the job will run."""
