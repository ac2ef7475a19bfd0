"""Row objects as users see them: enabling, reading and changing single rows, and cleaning up."""
