"""The one reader for every YAML or JSON file that users give us."""

from aliquot.core.documents.document import Document, Meaning
from aliquot.core.documents.nodes import Location
from aliquot.core.documents.reading import read_documents, read_file
from aliquot.core.documents.spelling import suggestion

__all__ = ["Document", "Location", "Meaning", "read_documents", "read_file", "suggestion"]
