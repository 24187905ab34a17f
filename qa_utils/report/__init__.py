"""From result folders to tables and pages."""
