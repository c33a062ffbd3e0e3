def to_html(*a):
    return ""
