"""Small PDF and Word files, built on the spot."""

import zipfile

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject, NumberObject


def pdf_object(values, kind=DictionaryObject):
    made = kind()
    for key, value in values.items():
        kinds = {str: NameObject, int: NumberObject, dict: pdf_object}
        made[NameObject(key)] = kinds[type(value)](value) if type(value) in kinds else value
    return made


def make_pdf(path, pages, scans=(), password=None):
    """`pages` holds each page's lines. The pages whose numbers are in `scans` also show a picture of a page's size."""
    writer = PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    for number, lines in enumerate(pages, 1):
        page, resources, content = writer.add_blank_page(612, 792), {"/Font": {"/F": font}}, DecodedStreamObject()
        drawing = "BT /F 9 Tf 11 TL 40 760 Td " + " ".join(f"<{line.encode().hex()}> Tj T*" for line in lines) + " ET"
        if number in scans:
            size = {"/Width": 800, "/Height": 1000, "/BitsPerComponent": 1, "/ColorSpace": "/DeviceGray"}
            picture = pdf_object({"/Subtype": "/Image", **size}, DecodedStreamObject)
            picture.set_data(bytes(100_000))
            resources["/XObject"] = {"/P": writer._add_object(picture.flate_encode())}
            drawing += " 612 0 0 792 0 0 cm /P Do"
        content.set_data(drawing.encode())
        page[NameObject("/Resources")] = pdf_object(resources)
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(path)
    return path


def make_docx(path, body):
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>')
    return path
