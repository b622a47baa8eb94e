"""Pictures and pages of an audit."""
