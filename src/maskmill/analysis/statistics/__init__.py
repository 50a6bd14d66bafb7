"""The one engine: every mean, error bar, interval and p-value comes from `pooling.pool`."""
