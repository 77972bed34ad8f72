"""Every use of torch's private API, and every difference between its releases."""
