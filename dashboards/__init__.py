"""What people look at: terminal tables and report pages."""
