"""The one reader for every YAML or JSON file that users give us."""

from aliquot.documents.document import Document, DocumentError, Meaning
from aliquot.documents.nodes import Location
from aliquot.documents.reading import read_documents, read_file

__all__ = ["Document", "DocumentError", "Location", "Meaning", "read_documents", "read_file"]
