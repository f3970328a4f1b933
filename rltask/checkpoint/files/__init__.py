"""Files on disks and at URLs, behind one interface."""
