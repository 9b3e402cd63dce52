"""What every other package needs: errors, files, notices and progress."""
