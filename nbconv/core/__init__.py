"""What operators and back ends share: geometry, views, tables, the `Program` protocol and its lowering."""
