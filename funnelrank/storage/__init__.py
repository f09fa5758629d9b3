"""Files on a disk or on S3, behind one type."""

from funnelrank.storage.location import Location, locate

__all__ = ["Location", "locate"]
