"""What built-in components and plug-ins share: base classes, the registry, invocation and the request context."""
