#!/bin/bash
cat > /app/slug.py <<'END'
def slug(title: str) -> str:
    return "-".join(title.lower().split())
END
