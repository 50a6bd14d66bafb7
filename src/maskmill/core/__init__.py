"""What every layer uses: errors, files, settings, plug-ins and the types of a result."""
