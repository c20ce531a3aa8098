"""Python environments: finding, describing and creating them, and changing their files safely."""
