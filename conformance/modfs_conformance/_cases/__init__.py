"""The cases, one topic a module. Importing a module declares its cases."""
