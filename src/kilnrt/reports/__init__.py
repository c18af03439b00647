"""What users read: reports, tables and progress bars."""
