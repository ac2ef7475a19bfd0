"""Query engines on top of offloaded scans."""
