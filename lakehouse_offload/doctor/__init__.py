"""For Ceph's operators: installing the class, and finding out why it does not answer."""
