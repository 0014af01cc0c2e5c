"""What a release wrote, offered or computed, checked through the public interface alone."""
