"""What we keep on disk: whose each file is, versioned records, and the job that a folder holds."""
