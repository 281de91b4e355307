title: API
