"""The few modules of the vendor's compiler package that its clients import, provided by opentrn."""

# Clients compare this with the vendor's releases, and put it in the keys of their caches.
__version__ = "2.0.0.0+opentrn"
